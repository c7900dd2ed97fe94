"""Which route and solver a job takes, from their estimated costs."""
