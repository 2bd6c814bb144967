"""The travelling salesman and capacitated vehicle routing problems."""
