"""The model checker on 60 faults that were planted without sight of it."""
