"""The model, its batches, and the interfaces that every fine-tuning method implements."""
