"""Tasks turn a request into a job of token sequences, and the job's outputs into a result. They start no threads."""
