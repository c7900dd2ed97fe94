"""Fast summation: A K Bᵀ in time linear in the points, for a kernel that is smooth away from zero distance.

Space is halved again and again into boxes. Between two boxes a and b of one size that do not touch, the kernel is
interpolated at Chebyshev nodes ξ, with Lagrange polynomials ℓ:

    k(x, y) ≈ Σᵢ Σⱼ ℓᵢ(x) k(ξᵢ, ηⱼ) ℓⱼ(y),   so the pair adds Mₐ k(ξ, η) M_bᵀ to A K Bᵀ,

where Mₐ[r, i] = Σₓ A[r, x] ℓᵢ(x) are the moments of the rows that touch a. Small boxes that touch are summed exactly,
which is the same formula with their points as nodes and the entries of A as moments.

This is the black-box fast multipole method (Fong and Darve, 2009), with an order for each level and axis, as in the
variable-order H²-matrices of Börm, Löhndorf and Melenk (2005).
"""
