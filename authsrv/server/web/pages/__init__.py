"""The HTML pages that users see."""
