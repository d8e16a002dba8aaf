"""The solvers, and the search that gives each part of a problem to one."""
