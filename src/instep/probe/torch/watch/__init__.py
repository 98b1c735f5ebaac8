"""The probe of a watched job. It has no adapter and no control, and calls no collective."""
