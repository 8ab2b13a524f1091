"""Code that runs in the supervisor process. Every run pays for its imports: no typing, no dataclasses."""
