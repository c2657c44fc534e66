"""Statistical tests of a fix against a control, on paired seeds or on independent runs."""
