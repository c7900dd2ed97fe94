"""xarray objects, dates and coordinate systems, decoded at the edge."""
