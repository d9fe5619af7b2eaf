"""The functions that the commands call. They import torch only once the request has been checked."""
