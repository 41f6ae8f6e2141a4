"""The checks of ``mlfleet doctor``. None of them changes anything."""
