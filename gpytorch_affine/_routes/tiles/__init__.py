"""Any kernel on any points, a tile at a time."""
