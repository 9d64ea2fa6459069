"""Tables: columns that are matched by name, cells that become inputs, and rows that are held out."""
