"""Backbones that run unmodified Hugging Face transformers on gluetune's unpadded batches."""
