"""The federated protocol: scheduling, client updates, aggregation and the global model."""
