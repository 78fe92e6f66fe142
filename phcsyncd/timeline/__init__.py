"""The shared-memory file: its layout and its writer. native/include/phcsync.h reads it."""
