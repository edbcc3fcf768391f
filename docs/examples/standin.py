"""A stand-in for a real rig: it reads a plan, runs it with noisy sensors, and saves a log. It knows nothing of lgoc.

Usage: python standin.py PLAN LOG
"""

import csv
import math
import random
import sys

plan_file, log_file = sys.argv[1:]
noise = random.Random(log_file)
with open(plan_file, newline="") as file:
    plan = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]

angle = rate = 0.0
rows = [[1000 + 10 * tick, 0, 0.0, 0.0, 0.0] for tick in range(5)]  # the logger starts before the run does
for step in [*plan, plan[-1]]:
    seen_angle, seen_rate = angle + noise.gauss(0, 5e-4), rate + noise.gauss(0, 0.01)
    torque = step["torque"]
    torque += step["K_torque_angle"] * (seen_angle - step["angle"]) + step["K_torque_rate"] * (seen_rate - step["rate"])
    torque = max(-2.0, min(2.0, torque))
    rows.append([1000 + 10 * len(rows), 1, math.degrees(seen_angle), seen_rate, torque])
    for _ in range(100):
        rate += 1e-4 * (torque - 0.8 * math.sin(angle) - 0.1 * math.tanh(rate / 0.3)) / 0.065
        angle += 1e-4 * rate

with open(log_file, "w", newline="", encoding="utf-8-sig") as file:
    writer = csv.writer(file, delimiter=";")
    writer.writerows([["Servo test bench"], [], ["Time_ms", "Running", "Encoder_deg", "Tacho", "Command"]])
    writer.writerows([str(value).replace(".", ",") for value in row] for row in rows)
