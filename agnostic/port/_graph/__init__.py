"""A model as data: a graph of Array API and `ag.nn` calls, its interpreter and its file."""
