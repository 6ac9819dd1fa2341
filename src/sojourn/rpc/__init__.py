"""Typed requests and replies, and the two transports that carry them: Unix sockets and ZeroMQ."""
