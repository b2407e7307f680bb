"""Times our compiled models beside their peers."""
