"""Running a module op by op, as the reference that compiled programs are compared with."""
