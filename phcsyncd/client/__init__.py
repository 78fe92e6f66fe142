"""Clients of the Varlink socket. `protocol` holds all that the two share."""
