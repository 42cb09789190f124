"""Optimizers for TensorFlow and Keras that find their own step size."""

from mslfun import extend, paper, plot, problems
from mslfun.covariance import compute_covariance
from mslfun.directions.adaptive import AdaBound, Adagrad, Adam, AMSGrad, RMSprop
from mslfun.directions.bfgs import BFGS
from mslfun.directions.momentum import SGDM, Gradient, HeavyBall, Nesterov, PolyakMomentum
from mslfun.directions.soap import Soap
from mslfun.extend.types import Info, State, StepSizeSource
from mslfun.functional import compile_step, init, step, update
from mslfun.keras.instrumentation import attach
from mslfun.keras.logger import SearchLogger
from mslfun.keras.optimizer import MSLOptimizer
from mslfun.keras.presets import MSLBFGS, MSLSGDM, MSLAdam, MSLAdamW, MSLSoap
from mslfun.method import Method
from mslfun.minimization import Result, compile_minimize, minimize
from mslfun.presets import tuning_free
from mslfun.repairs import Correct, NoRepair, Restart
from mslfun.rules.armijo import Armijo
from mslfun.rules.constant import Constant
from mslfun.rules.momentum_free import MomentumFree
from mslfun.rules.polyak import PolyakStep
from mslfun.rules.smoothed_armijo import SmoothedArmijo
from mslfun.rules.unit_armijo import UnitArmijo
from mslfun.schedules import Ramp
from mslfun.variables import Variables

__version__ = "0.2.0"

__all__ = [
    "BFGS",
    "MSLBFGS",
    "MSLSGDM",
    "SGDM",
    "AMSGrad",
    "AdaBound",
    "Adagrad",
    "Adam",
    "Armijo",
    "Constant",
    "Correct",
    "Gradient",
    "HeavyBall",
    "Info",
    "MSLAdam",
    "MSLAdamW",
    "MSLOptimizer",
    "MSLSoap",
    "Method",
    "MomentumFree",
    "Nesterov",
    "NoRepair",
    "PolyakMomentum",
    "PolyakStep",
    "RMSprop",
    "Ramp",
    "Restart",
    "Result",
    "SearchLogger",
    "SmoothedArmijo",
    "Soap",
    "State",
    "StepSizeSource",
    "UnitArmijo",
    "Variables",
    "attach",
    "compile_minimize",
    "compile_step",
    "compute_covariance",
    "extend",
    "init",
    "minimize",
    "paper",
    "plot",
    "problems",
    "step",
    "tuning_free",
    "update",
]
