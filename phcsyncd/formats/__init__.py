"""Codecs for users' files. They know no clock: columns go out, and answers come back in."""
