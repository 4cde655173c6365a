! What one_sided.c does, with Fortran's coarrays.
program coarrays
  implicit none
  integer, parameter :: length = 2**17
  integer, allocatable :: window(:)[:], block(:)
  integer :: round, total, me, images

  me = this_image()
  images = num_images()
  allocate (window(length)[*])
  total = 0
  do round = 1, 3
    allocate (block(length), source=round*me)
    sync all
    window(:)[mod(me, images) + 1] = block
    sync all
    if (window(length) /= round*(mod(me + images - 2, images) + 1)) error stop 1
    total = total + window(length)
    deallocate (block)
  end do
  call co_sum(total)
  if (me == 1) print '(a, i0)', 'sum=', total
end program
