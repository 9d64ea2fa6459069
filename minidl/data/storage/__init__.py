"""Where rows are kept. The rest of `data` reads them through a `column.Column`, and need know nothing else here.

column, parts                       a column joins the parts that hold one top's rows
arrays                              parts in memory, from whatever users hold rows in
files, hdf5, hdf5_rows, opening     parts in HDF5 files
derived                             parts computed from others: decoded, picked by name, cut to size
layouts, scratch                    quicker ways to read, past HDF5
stamps, holes                       files that have changed, and rows that were never written
foreign, netcdf, packed, kinds      the conventions of other programs, and of `pack`
"""
