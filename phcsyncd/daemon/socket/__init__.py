"""The daemon's Varlink socket, for programs that do not read shared memory.

server.py listens, splits each connection's bytes into requests, and enforces the limits. methods.py
answers the requests, using the same reader as any other program. varlink.py decodes calls, and
encodes replies and errors. The two .varlink files define the interfaces, and are served to clients
that ask for them.

Everything here runs on the main process's event loop. The clients are in `phcsyncd.reader`.
"""
