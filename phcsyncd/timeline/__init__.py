"""The shared-memory file: its layout, its writer, and phcsync.h, which reads it."""
