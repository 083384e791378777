"""The parts of text generation that need no engine: sampling, chats, constraints, and tokens back to text."""
