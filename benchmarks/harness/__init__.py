"""Running arms side by side, and turning their times into tables."""
