"""Why a program is as it is: gathering that from a compilation, and showing it."""
