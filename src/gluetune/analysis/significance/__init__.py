"""Whether a gap between scores is more than noise, as pure functions of predictions."""
