"""The interfaces of other attention libraries, served by attnmux. They only translate arguments."""
