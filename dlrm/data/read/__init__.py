"""From files and Python values to blocks of Arrow columns, still as the user wrote them."""
