"""Federated averaging (FedAvg): the server's rounds, a client's training, and simulated clients."""
