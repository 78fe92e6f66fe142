"""The alignment file: what it holds, and its bytes."""
