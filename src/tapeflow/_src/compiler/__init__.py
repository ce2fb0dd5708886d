"""Passes from graph to graph, which every back end shares."""
