"""The EG-ResNet architecture, in the form that is trained."""
