"""From Arrow columns to dense values and table rows. Training and scoring share all of it."""
