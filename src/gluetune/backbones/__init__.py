"""Stock transformers models, run on flat batches."""
