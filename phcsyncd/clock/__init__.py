"""The Python reader, over one interface to where segments are kept: `store.Store`."""
