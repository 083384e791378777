"""Running jobs of token sequences in batches, on the package's only long-lived threads. It knows no task or model."""
