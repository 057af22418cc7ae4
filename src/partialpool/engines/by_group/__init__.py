"""One factor, whose groups are independent given all else: an inner rule integrates out each one's effects."""
