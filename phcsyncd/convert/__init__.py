"""Users' files through clocks."""
