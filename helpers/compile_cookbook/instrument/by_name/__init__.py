"""This package makes the runs that are compared by parameter name, whatever their sharding."""
