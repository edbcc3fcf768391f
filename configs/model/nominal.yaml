name: nominal
