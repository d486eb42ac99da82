"""What a build is asked for, and what it is made with."""
