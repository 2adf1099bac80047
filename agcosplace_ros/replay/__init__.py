"""Running recordings through the localizer, and scoring the results."""
