"""Each dtype under its torch names."""

from tensorkeep._native import _as_dtype

bool = _as_dtype("bool")
uint8 = _as_dtype("uint8")
int8 = _as_dtype("int8")
int16 = _as_dtype("int16")
uint16 = _as_dtype("uint16")
int32 = _as_dtype("int32")
uint32 = _as_dtype("uint32")
int64 = _as_dtype("int64")
uint64 = _as_dtype("uint64")
float16 = _as_dtype("float16")
bfloat16 = _as_dtype("bfloat16")
float32 = _as_dtype("float32")
float64 = _as_dtype("float64")
complex32 = _as_dtype("complex32")
complex64 = _as_dtype("complex64")
complex128 = _as_dtype("complex128")
float8_e4m3fn = _as_dtype("float8_e4m3fn")
float8_e4m3fnuz = _as_dtype("float8_e4m3fnuz")
float8_e5m2 = _as_dtype("float8_e5m2")
float8_e5m2fnuz = _as_dtype("float8_e5m2fnuz")
float8_e8m0fnu = _as_dtype("float8_e8m0fnu")
float4_e2m1fn_x2 = _as_dtype("float4_e2m1fn_x2")
bits8 = _as_dtype("bits8")
bits16 = _as_dtype("bits16")
bits1x8 = _as_dtype("bits1x8")
bits2x4 = _as_dtype("bits2x4")
bits4x2 = _as_dtype("bits4x2")
qint8 = _as_dtype("qint8")
quint8 = _as_dtype("quint8")
qint32 = _as_dtype("qint32")
quint4x2 = _as_dtype("quint4x2")
quint2x4 = _as_dtype("quint2x4")

half = float16
float = float32
double = float64
short = int16
int = int32
long = int64
chalf = complex32
cfloat = complex64
cdouble = complex128
