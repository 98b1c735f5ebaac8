"""The only code that decides what to train next. Tasks, commands and the pytest plugin all call it."""
