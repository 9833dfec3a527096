"""Triton sources. They are compiled at export; serving loads the cubins and never imports these."""
