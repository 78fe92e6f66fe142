"""The Varlink socket: its connections, its methods and its messages."""
