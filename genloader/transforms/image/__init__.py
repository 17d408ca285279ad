"""Steps for images, and for the masks, boxes and keypoints that move with them."""
