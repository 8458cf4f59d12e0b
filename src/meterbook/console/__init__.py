"""The pages: the console for staff, and the portal for customers. They hold no rule."""
