"""The small networks, each of which turns a batch of word vectors into one feature vector per text."""
